description: "RTE on GPT-2 with GPT-3's alternating dense and banded attention."
extends: gpt2/rte
architecture:
  attention: [dense, "band:256"]

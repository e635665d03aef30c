description: "The medium one of the three tiny language models."
extends: ladder/small
architecture: {layers: 4, width: 64, heads: 2}

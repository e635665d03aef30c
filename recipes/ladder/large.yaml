description: "The largest of the three tiny language models."
extends: ladder/small
architecture: {layers: 6, width: 128, heads: 4}

name: numpy
row_block: 64
tile_tokens: 64
tile_rows: 384

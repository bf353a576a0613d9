{name: numpy, row_tile: 2, row_band_bytes: 786432, tile_tokens: 64, tile_rows: 384}

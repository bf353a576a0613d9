// Activations in int8, counted in blocks of 32 columns. First come the codes, as [row][column] in signed bytes. Then
// come two f32 for each block, as [row][block]: its scale, and the sum of its codes. Rows are padded with zeros.
const BLOCKS = (COLUMNS + 31u) / 32u;
const ROW_BLOCKS = {{ row_blocks }}u;
const ALL_BLOCKS = {{ int8_rows }}u * ROW_BLOCKS;

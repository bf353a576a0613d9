// The order of a dot product over COLUMNS. Chunks go to the lanes in turn, and a lane's last may lie past the end.
const LANES = {{ arithmetic.lanes(columns) }}u;
const LANE_CHUNKS = (CHUNKS + LANES - 1u) / LANES;

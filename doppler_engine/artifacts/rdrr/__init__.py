"""RDRR, the format of Doppler (JavaScript), and its manifest.json, which can also describe files in place."""

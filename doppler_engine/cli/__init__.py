"""The `doppler` command. It holds no logic of its own."""

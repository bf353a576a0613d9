name: float32

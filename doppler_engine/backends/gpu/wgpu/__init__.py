"""The wgpu driver: adapters, buffers, pipelines and queues."""

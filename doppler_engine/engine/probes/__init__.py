"""Looking into a run: probes, the finiteness guard, the kernel trace and the load on experts."""

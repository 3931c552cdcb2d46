"""What an operator sees and steers: probes, gauges, the dump and the routes under /aginfer/."""

"""What nodes, coordinators and stores exchange. No I/O, no clock and no tensors."""

"""Networks, optimizers and statistics that several agents share."""

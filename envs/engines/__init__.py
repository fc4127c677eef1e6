"""The C and MJX physics engines behind one interface, and the analysis of MuJoCo models."""

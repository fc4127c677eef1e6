"""The replaceable parts of a streaming learner, and the base class that assembles them."""

"""The plotting functions of `nsbench.plots`, from which a report composes its figures."""

"""The torch backend: the kernels in plain torch operators, for any device."""

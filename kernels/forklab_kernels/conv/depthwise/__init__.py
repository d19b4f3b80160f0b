"""Depthwise convolution. It has no sum over channels for a tensor core, so each thread takes a patch."""

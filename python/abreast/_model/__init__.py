"""Code that the Keras and PyTorch front ends share."""

"""The Keras front end."""

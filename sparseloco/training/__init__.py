"""The only package that knows that the tensors are a language model."""

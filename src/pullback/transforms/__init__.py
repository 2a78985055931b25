"""The function transformations: pytree, argument and error handling around the interpreters."""

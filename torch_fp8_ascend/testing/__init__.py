"""The float64 oracle and the call generator. They import nothing else of the package."""

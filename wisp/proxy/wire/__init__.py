"""The providers' formats. Nothing outside this package reads a provider's fields."""

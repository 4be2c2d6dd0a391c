"""All that draws on the terminal, or asks the person there."""

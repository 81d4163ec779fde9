"""Weight-only and LLM.int8 linear layers. K is the input's features, and N the output's."""

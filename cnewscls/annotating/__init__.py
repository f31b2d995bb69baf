"""`annotate`: an LLM labels those rows of a crawl that teach a fast model most."""

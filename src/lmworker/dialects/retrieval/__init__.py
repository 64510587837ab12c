"""OpenAI's embeddings, and Cohere's rerank."""

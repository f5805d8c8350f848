# InfoAgent: the engine's results as they come, against the cascade, in training and evaluation alike.
out: runs/retriever
study:
  recipe: qwen3-14b
  seeds: [0, 1, 2]
  arms:
    plain-retriever:
      search:
        named_page: false
        bm25: {enabled: false}
        embedder: {enabled: false}
        reranker: {enabled: false}
        snippet: {enabled: false}

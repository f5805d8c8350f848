# InfoAgent: the engine's results as they come, against the cascade, in training and evaluation alike.
# The encyclopaedia's pages fit in a snippet, so here only their ranking can differ.
out: runs/quickstart-retriever
study:
  recipe: [quickstart, quickstart-short]
  seeds: [0, 1, 2]
  arms:
    plain-retriever:
      search:
        named_page: false
        bm25: {enabled: false}
        embedder: {enabled: false}
        reranker: {enabled: false}
        snippet: {enabled: false}
search:
  embedder:
    model: sentence-transformers/all-MiniLM-L6-v2
  reranker:
    model: cross-encoder/ms-marco-MiniLM-L6-v2

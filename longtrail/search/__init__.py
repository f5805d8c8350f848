"""The search tool: engines, the crawler, the ranking cascade, the cache and the HTTP service."""

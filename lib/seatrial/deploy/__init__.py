"""Turn suites and a site into pools, blocks and deployments."""

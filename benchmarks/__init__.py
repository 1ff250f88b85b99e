"""Our figures beside our peers': see docs/performance.md."""

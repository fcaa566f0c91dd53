"""Each way to keep to a dollar limit, at its strictest documented setting.

A limiter yields a function that runs one agent, the errors by which it says stop, and a function that gives the
spend as it reports it, or None for unknown.
"""

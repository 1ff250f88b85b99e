"""The agent, which runs inside the engine's processes and needs only the standard library and pyzmq.

It has three levels, so that a process pays only for what it is:

    dormant      `start` watches imports, and nothing else is loaded
    hooked       a module of interest was imported, and its table of hooks is applied; no thread, no socket
    identified   the process's role is known: it connects, says hello and reports (`process`)

No fault of the agent's may reach the engine: whatever the engine's threads call goes through `safely`.
"""

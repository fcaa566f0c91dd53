"""Running the command as a user does, in a process of its own."""

import resource


def command_ms(launcher, home, *words):
    """Its CPU time from start to exit, with that of its children, and what it printed. It must exit with 0."""
    return python_ms(launcher, home, "-m", "orchestrator", *words)


def python_ms(launcher, home, *arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    printed = launcher.python(arguments, home=home)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return 1000 * (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime), printed

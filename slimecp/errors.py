"""Errors that the command line shows as a message instead of a traceback."""


class UsageError(Exception):
    """A mistake in the user's flags, files or plugins. The command exits with status 2."""


class JobError(Exception):
    """A failure of a running job whose message already names the cause. The command exits with status 1."""


class TrainerLost(JobError):
    """A trainer rank died, hung or lost its peers, for no reason that would make new ranks fail alike."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised like Ctrl-C so that whatever cleans up after one cleans up after both."""

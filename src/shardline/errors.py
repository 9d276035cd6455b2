"""The errors that users can fix themselves."""


class UserError(Exception):
    """A problem with the user's config, data or code.

    The message names the cause and the remedy. The command line prints it once for the whole job, without a
    traceback.
    """


class StepFailed(UserError):
    """A step failed before it changed any model. All ranks raise it, so the previous step can be saved."""

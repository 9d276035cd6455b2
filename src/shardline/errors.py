"""The errors that users can fix themselves."""


class UserError(Exception):
    """A problem with the user's config, data or code.

    It is printed once for the whole job, without a traceback, so its message must name the cause and
    the remedy.
    """


class StepFailed(UserError):
    """A step failed before it changed any model. All ranks raise it, so the previous step can be saved."""

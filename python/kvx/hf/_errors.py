"""Why a model cannot be served."""


class NotServableError(Exception):
    """Its message continues a sentence that begins with the layer or the model."""

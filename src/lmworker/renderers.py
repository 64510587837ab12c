"""What another package needs to add a renderer. These names are public."""

from lmworker.runtime.renderers.base import Conversation, ModelFiles, Prompt, Renderer
from lmworker.runtime.renderers.registry import register

__all__ = ["Conversation", "ModelFiles", "Prompt", "Renderer", "register"]

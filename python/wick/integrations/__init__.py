"""Importing this registers Wick with Transformers' Trainer, Accelerate, Lightning and safetensors.

It imports none of them, and does not register the device: each is extended when the program imports it,
before or after this. docs/libraries.md says what works.
"""

from wick.integrations import _hugging_face, _lightning, _safetensors

_hugging_face.install()
_lightning.install()
_safetensors.install()

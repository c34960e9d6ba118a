"""The base of every pydantic format."""

from collections.abc import Callable
from functools import cache
from typing import Any, NotRequired, TypedDict, get_type_hints

import msgspec
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model, model_validator, with_config


class Model(BaseModel):
    """Frozen, strict about types, and closed to unknown keys."""

    # Validators are built on first use, because most commands need only one or two of them.
    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, defer_build=True, serialize_by_alias=True
    )

    def dump_non_defaults(self) -> dict[str, Any]:
        """The JSON value without fields left at their default, so a new optional field changes no digest."""
        # `model_dump` passes a dozen more arguments, which takes as long as dumping a small case.
        document: dict[str, Any] = self.__pydantic_serializer__.to_python(self, exclude_defaults=True)
        return document


@cache
def build_normalizer(model: type[Model]) -> Callable[[Any], dict[str, Any]]:
    """A function equal to `model.model_validate(value).dump_non_defaults()`, for a model of many defaults.

    It creates no instance, so an absent field costs nothing. `model` must declare validators in its types.
    """
    annotations: dict[str, Any] = {}
    defaults, excluded_keys = {}, set()
    for name, field in model.model_fields.items():
        key, annotation = field.alias or name, field.rebuild_annotation()
        annotations[key] = annotation if field.is_required() else NotRequired[annotation]
        default = field.get_default(call_default_factory=True)
        defaults[key] = default.dump_non_defaults() if isinstance(default, Model) else default
        excluded_keys |= {key} if field.exclude else set()
    document_type = with_config(extra="forbid", strict=True)(TypedDict(model.__name__, annotations))  # type: ignore[operator]
    adapter = TypeAdapter(document_type)
    validate, serialize = adapter.validator.validate_python, adapter.serializer.to_python

    def normalize(value: Any) -> dict[str, Any]:
        items = serialize(validate(value), exclude_defaults=True).items()
        return {key: item for key, item in items if item != defaults[key] and key not in excluded_keys}

    return normalize


@cache
def derive_model(struct_type: type[Any]) -> type[Model]:
    """The model that validates a `caselock.checks.base.Options` subclass and provides its JSON Schema."""
    struct_fields = {field.name: field for field in msgspec.structs.fields(struct_type)}
    definitions: dict[str, Any] = {}
    for name, annotation in get_type_hints(struct_type, include_extras=True).items():
        if field := struct_fields.get(name):
            metadata = getattr(annotation, "__metadata__", ())
            arguments = {
                "description": next((item for item in metadata if isinstance(item, str)), msgspec.NODEFAULT),
                "alias": field.encode_name,
                "default": field.default,
                "default_factory": field.default_factory,
            }
            arguments = {key: value for key, value in arguments.items() if value is not msgspec.NODEFAULT}
            definitions[name] = (annotation, Field(**arguments))

    def validate_options(model: Model) -> Model:
        struct_type(**vars(model)).validate_options()
        return model

    validators: dict[str, Any] = {"validate_options": model_validator(mode="after")(validate_options)}
    return create_model(
        struct_type.__name__,
        __base__=Model,
        __doc__=struct_type.__doc__,
        __validators__=validators if hasattr(struct_type, "validate_options") else {},
        **definitions,
    )

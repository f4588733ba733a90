"""The description and the range of each parameter, as `ros2 param describe` and rqt show them."""

import sys

from pydantic import BaseModel
from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor

_MAX_INTEGER = 2**63 - 1


def create_descriptor(settings: BaseModel, name: str, is_read_only: bool) -> ParameterDescriptor:
    """Describe the field of `settings` that has the dotted `name`. A ROS range includes its bounds."""
    descriptor = ParameterDescriptor(dynamic_typing=True, read_only=is_read_only)
    field_name, _, nested_name = name.partition(".")
    value = getattr(settings, field_name)
    if nested_name:
        return (
            create_descriptor(value, nested_name, is_read_only)
            if isinstance(value, BaseModel)
            else descriptor
        )
    field = type(settings).model_fields[field_name]
    descriptor.description = field.description or ""
    bounds = {
        side: getattr(constraint, attribute)
        for constraint in field.metadata
        for attribute, side in (("ge", "low"), ("gt", "low"), ("le", "high"), ("lt", "high"))
        if hasattr(constraint, attribute)
    }
    if bounds and field.annotation is int:
        low = bounds.get("low", -_MAX_INTEGER)
        high = bounds.get("high", _MAX_INTEGER)
        descriptor.integer_range = [IntegerRange(from_value=low, to_value=high, step=1)]
    elif bounds and field.annotation is float:
        low = float(bounds.get("low", -sys.float_info.max))
        high = float(bounds.get("high", sys.float_info.max))
        descriptor.floating_point_range = [FloatingPointRange(from_value=low, to_value=high)]
    return descriptor

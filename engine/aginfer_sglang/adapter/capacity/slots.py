"""Host slots that have gone to the GPU remember their tensor on the CPU. Reading them back would wait for a stream."""

from typing import Any

from aginfer_sglang.adapter.wrap import Hook


def on_cpu(slots: Any) -> Any:
    return getattr(slots, "aginfer_on_cpu", slots).cpu()


def remembering(moved: Any, slots: Any) -> Any:
    """Slots that stay on the CPU are left alone, since SGLang may have sorted them."""
    if moved is not slots and moved.device.type != "cpu":
        moved.aginfer_on_cpu = on_cpu(slots)
    return moved


def move_indices(move: Hook, controller: Any, host_indices: Any, device_indices: Any) -> Any:
    moved, device_indices = move(controller, host_indices, device_indices)
    return remembering(moved, host_indices), device_indices

"""Which fused attention kernels torch has for a card."""

import enum

import torch


class AttentionKernels(enum.Enum):
    """Where neither kernel applies, torch forms all scores, and memory is quadratic in the length."""

    EFFICIENT = "memory-efficient only, and not in bfloat16"
    NARROW_FLASH = "flash, but not for all heads wider than 192, and memory-efficient"
    FLASH = "flash and memory-efficient"
    CUDNN = "those, and cuDNN's, which takes a mask together with grouped keys"

    @classmethod
    def of(cls, capability: tuple[int, int] | None) -> "AttentionKernels":
        """`capability` is CUDA's, or None for an AMD card."""
        if capability is None:
            return cls.FLASH
        if capability < (8, 0):
            return cls.EFFICIENT
        if capability[0] in (9, 10) and torch.__version__ >= "2.9":
            return cls.CUDNN
        small_shared_memory = (8, 6) <= capability <= (8, 9) or capability[0] == 12
        return cls.NARROW_FLASH if small_shared_memory else cls.FLASH

    def flash(self, dtype: torch.dtype, width: int, dropout: float) -> bool:
        """Whether flash attention can train heads of this width."""
        if self is AttentionKernels.EFFICIENT or dtype not in (torch.float16, torch.bfloat16):
            return False
        if self is AttentionKernels.NARROW_FLASH and width > 192:
            return 224 < width <= 256 and not dropout
        return width <= 256

    def efficient(self, dtype: torch.dtype) -> bool:
        """Whether the memory-efficient kernel takes this dtype."""
        lacks_bfloat16 = self is AttentionKernels.EFFICIENT and dtype == torch.bfloat16
        return dtype != torch.float64 and not lacks_bfloat16

/* The link fails if the code or the memory outgrows these. */
MEMORY
{
  FLASH : ORIGIN = 0x00000000, LENGTH = 48K
  MODEL : ORIGIN = 0x00010000, LENGTH = 1M
  RAM   : ORIGIN = 0x20000000, LENGTH = 192K
}

SECTIONS
{
  .model : { *(.rodata.*GPT_IMAGE*) } > MODEL
}

ASSERT(_stack_start - _stack_end >= 16K, "the stack needs 16K")

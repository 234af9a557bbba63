// The library's entry points: see entry_points.cpp.

        .set    stub_count, 0

        .macro  stub
        .balign 16
        mov     $stub_count, %eax
        movd    %eax, %xmm2
        jmp     ckpt_enter
        .set    stub_count, stub_count + 1
        .endm

        .macro  export names:vararg
        .irp    name, \names
        .section .rodata
1:      .asciz  "\name"
        .section .data.rel.ro, "aw"
        .quad   1b
        .text
        .balign 16
        .globl  \name
        .type   \name, @function
\name:  stub
        .size   \name, . - \name
        .endr
        .endm

        .section .data.rel.ro, "aw"
        .balign 8
        .globl  ckpt_exported_names, ckpt_exported_count, ckpt_stubs
        .hidden ckpt_exported_names, ckpt_exported_count, ckpt_stubs
ckpt_exported_names:

        .text
        .balign 16
ckpt_stubs:
#include "core/tracker/hooks/driver_functions.inc"

        .section .rodata
        .balign 4
ckpt_exported_count:
        .long   stub_count

        .text
        .rept   CKPT_STUB_COUNT - stub_count
        stub
        .endr

// The loader goes by its caller's address. So these ask who is to answer, with the three arguments
// and that address, and then jump there.
        .irp    name, dlopen, dlsym, dlvsym
        .balign 16
        .globl  \name
        .type   \name, @function
\name:
        .cfi_startproc
        sub     $24, %rsp
        .cfi_adjust_cfa_offset 24
        mov     %rdi, (%rsp)
        mov     %rsi, 8(%rsp)
        mov     %rdx, 16(%rsp)
        mov     24(%rsp), %rcx
        call    ckpt_choose_\name
        mov     (%rsp), %rdi
        mov     8(%rsp), %rsi
        mov     16(%rsp), %rdx
        add     $24, %rsp
        .cfi_adjust_cfa_offset -24
        jmp     *%rax
        .cfi_endproc
        .size   \name, . - \name
        .endr

// The tracker's own dlsym, whatever is preloaded in front of it.
        .globl  ckpt_dlsym
        .hidden ckpt_dlsym
        .set    ckpt_dlsym, dlsym

        .section .note.GNU-stack, "", @progbits

/* Asks for glibc's first version of each function that it has since given another, so that a library
 * built here loads on any system with glibc 2.17 or later. The versions differ only in handling errors. */
#ifndef OKL_GLIBC_H
#define OKL_GLIBC_H

#include <stdint.h>

#if defined(__GLIBC__) && defined(__x86_64__)
#define OKL_FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5");
#elif defined(__GLIBC__) && defined(__aarch64__)
#define OKL_FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.17");
#else
#define OKL_FIRST_VERSION(name)
#endif

/* What arithmetic among scalars calls, and what a compiler may turn that into. */
OKL_FIRST_VERSION(exp)
OKL_FIRST_VERSION(exp2)
OKL_FIRST_VERSION(exp10)
OKL_FIRST_VERSION(log)
OKL_FIRST_VERSION(pow)

#endif

/* opkiln._runtime._binder. Its functions trust their caller, and are described in _binder.pyi. */
#include "binder.h"

static PyObject *pool_address(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return PyLong_FromVoidPtr((void *)okl_pool_parallel);
}

#define FUNCTION(name) {#name, name, METH_FASTCALL, 0}
static PyMethodDef functions[] = {FUNCTION(call), FUNCTION(prepare),      FUNCTION(finish),       FUNCTION(recognise),
                                  FUNCTION(run),  FUNCTION(dense_layout), FUNCTION(find_overlap), FUNCTION(pool_address), {0}};
static PyModuleDef module = {.base = OKL_STATIC_OBJECT, .name = "opkiln._runtime._binder", .size = -1, .methods = functions};

OKL_EXPORT PyObject *PyInit__binder(void) {
    start_views();
    start_launcher();
    return PyErr_Occurred() ? 0 : PyModule_Create2(&module, PYTHON_ABI_VERSION);
}

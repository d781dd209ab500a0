/* The part of CPython's stable ABI (3.10) that the binder uses, so that building it needs no Python.h. */
#ifndef OKL_PYTHON_H
#define OKL_PYTHON_H

#include <stdint.h>

typedef intptr_t Py_ssize_t;
typedef struct PyObject {
#ifdef OKL_FREE_THREADED /* which has no stable ABI, so such a build is for one version */
    uintptr_t owner;
    uint32_t flags, local_references;
#endif
    Py_ssize_t references;
    struct PyObject *type;
} PyObject;

#ifdef OKL_FREE_THREADED
#define OKL_STATIC_OBJECT {.local_references = UINT32_MAX}
#else
#define OKL_STATIC_OBJECT {.references = 1}
#endif

typedef struct {
    const char *name;
    PyObject *(*function)(PyObject *module, PyObject *const *args, Py_ssize_t count);
    int flags;
    const char *doc;
} PyMethodDef;

typedef struct {
    PyObject base;
    void *init;
    Py_ssize_t index;
    PyObject *copy;
    const char *name, *doc;
    Py_ssize_t size;
    PyMethodDef *methods;
    void *slots, *traverse, *clear, *free;
} PyModuleDef;

enum { METH_FASTCALL = 0x80, PYTHON_ABI_VERSION = 3, Py_EQ = 2 };

#pragma GCC visibility push(default)
extern PyObject _Py_NoneStruct, _Py_TrueStruct, PyBool_Type, PyFloat_Type, PyList_Type, PyLong_Type, PyTuple_Type, PyUnicode_Type;
extern PyObject *PyExc_Exception;
#define Py_None (&_Py_NoneStruct)
#define Py_True (&_Py_TrueStruct)

void Py_DecRef(PyObject *);
PyObject *Py_NewRef(PyObject *), *Py_BuildValue(const char *, ...), *PyNumber_Index(PyObject *), *PyModule_Create2(PyModuleDef *, int);
PyObject *PyBool_FromLong(long), *PyFloat_FromDouble(double), *PyLong_FromLongLong(long long), *PyLong_FromVoidPtr(void *);
double PyFloat_AsDouble(PyObject *);
long long PyLong_AsLongLong(PyObject *);
void *PyLong_AsVoidPtr(PyObject *);
PyObject *PyBytes_FromStringAndSize(const char *, Py_ssize_t);
char *PyBytes_AsString(PyObject *);
PyObject *PyTuple_New(Py_ssize_t), *PyTuple_GetItem(PyObject *, Py_ssize_t), *PySequence_Tuple(PyObject *);
PyObject *PyList_New(Py_ssize_t), *PyList_GetItem(PyObject *, Py_ssize_t);
Py_ssize_t PyTuple_Size(PyObject *);
int PyTuple_SetItem(PyObject *, Py_ssize_t, PyObject *), PyList_SetItem(PyObject *, Py_ssize_t, PyObject *);
int PyList_Append(PyObject *, PyObject *);
Py_ssize_t PyList_Size(PyObject *);
PyObject *PyDict_GetItem(PyObject *, PyObject *);
int PyDict_SetItem(PyObject *, PyObject *, PyObject *), PyDict_Next(PyObject *, Py_ssize_t *, PyObject **, PyObject **);
PyObject *PyObject_CallNoArgs(PyObject *), *PyObject_CallFunctionObjArgs(PyObject *, ...);
PyObject *PyObject_CallFunction(PyObject *, const char *, ...), *PyObject_CallMethodObjArgs(PyObject *, PyObject *, ...);
PyObject *PyObject_GetAttr(PyObject *, PyObject *), *PyUnicode_InternFromString(const char *);
int PyObject_IsTrue(PyObject *), PyObject_RichCompareBool(PyObject *, PyObject *, int);
PyObject *PyCapsule_New(void *, const char *, void (*)(PyObject *));
void *PyCapsule_GetPointer(PyObject *, const char *);
PyObject *PyErr_Occurred(void), *PyErr_NoMemory(void);
int PyErr_ExceptionMatches(PyObject *);
void PyErr_Clear(void), PyErr_SetObject(PyObject *, PyObject *);
void PyErr_Fetch(PyObject **, PyObject **, PyObject **), PyErr_Restore(PyObject *, PyObject *, PyObject *);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *);
unsigned long PyThread_get_thread_ident(void);
#pragma GCC visibility pop

#endif

from setuptools import setup

setup(cffi_modules=["build_jobqueue.py:builder"])

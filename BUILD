load("@pypi//:requirements.bzl", "all_requirements")
load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

# The glob follows the symlinks `jaxrl/envs` and `jaxrl/experiments`.
py_library(
    name = "jaxrl_lib",
    srcs = glob(["jaxrl/**/*.py"]),
    data = glob([
        "jaxrl/**/*.pyi",
        "jaxrl/**/*.xml",
    ]),
    imports = ["."],
    visibility = ["//visibility:public"],
    deps = all_requirements,
)

py_binary(
    name = "cli",
    srcs = ["jaxrl/__main__.py"],
    legacy_create_init = False,
    main = "jaxrl/__main__.py",
    deps = [":jaxrl_lib"],
)

py_library(
    name = "test_lib",
    testonly = True,
    srcs = glob(["tests/**/*.py"]),
    data = [
        "CHANGELOG.md",
        "README.md",
        "mkdocs.yml",
        "pyproject.toml",
    ] + glob([
        "docs/**",
        "experiments/notebooks/*.ipynb",
        "experiments/**/*.json",
        "tests/**/*.json",
        "tests/**/*.npz",
        "tests/llm/checkpoints/**",
        "tests/promises/format_*/**",
        "tests/promises/manual/*.txt",
    ]),
    deps = [":jaxrl_lib"],
)

# One target for each file, such as //:core_test_config. A pytest file run by itself would pass
# whatever happens, so each goes through a main that returns pytest's status.
[
    py_test(
        name = path[len("tests/"):-len(".py")].replace("/", "_"),
        size = "large",
        srcs = ["tests/bazel_main.py"],
        args = [path],
        legacy_create_init = False,
        main = "tests/bazel_main.py",
        deps = [":test_lib"],
    )
    for path in glob(
        ["tests/**/test_*.py"],
        exclude = ["tests/experiments/test_learning.py"],
    )
]

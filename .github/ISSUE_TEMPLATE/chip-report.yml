name: Report from a chip / 上机报告
description: You ran the package on an Ascend NPU, and it worked, failed or was slow.
body:
  - type: markdown
    attributes:
      value: |
        Run `torch-fp8-ascend report` on an idle chip. It writes `fp8-report.md`, which holds no
        user name, host name or home path. A report in which everything passes helps too.

        请在空闲的芯片上运行 `torch-fp8-ascend report`。生成的 `fp8-report.md` 不含用户名、主机名和主目录路径。即使全部通过，也欢迎提交。
  - type: textarea
    id: report
    attributes:
      label: fp8-report.md
      description: Paste the whole file. If the command did not finish, paste what it wrote.
    validations:
      required: true
  - type: textarea
    id: problem
    attributes:
      label: Your own call, if one fails or is slow
      description: Give a short script, what it printed, and what you expected.

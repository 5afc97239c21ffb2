# ansible-playbook -i INVENTORY ansible/site.yml -e '{"gpurig_specs": ["torch", "torchvision"]}'
- name: Get the framework working on every host's GPU
  hosts: all
  gather_facts: false
  roles:
    - gpurig
